"""What every engine does with a connector: what it loads, offers and stores, and what it reports.

`policy` makes those decisions for all engines. An engine with a thread for each request, such as
the embedded one, calls it directly. One with a scheduler loop and ranks, such as vLLM, calls
`steps`, which runs the same policy without ever waiting. One with a scheduler in each rank, such as
SGLang, calls `lockstep`. `base` has what an engine must provide.
"""
