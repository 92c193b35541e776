# SGLang, with one GPU for each worker, over TCP. Not run on GPUs.
engine: sglang
prefill:
  args: [--page-size=64]
decode:
  args: [--page-size=64]
