"""examples/with_swift.py on two processes. Run it with scripts/try_framework.py."""

from frameworks import tuning
from support.processes import ROOT, torchrun

tuning.make_model()
tuning.write_data("train.jsonl")
flags = ["--max-tokens=384", "--grad-accum=2", "--epochs=2"]
flags += ["--learning-rate=3e-3", "--logging-steps=1"]
torchrun(2, ROOT / "examples/with_swift.py", "train.jsonl", "--model", tuning.MODEL, *flags)
tuning.check_run("ms-swift, LoRA, 2 processes", "run", epochs=2)
