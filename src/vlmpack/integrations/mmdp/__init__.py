"""mmdp's dataset and collator, for samples that are tokenised already."""
