"""The OpenAI API in front of prefill and decode workers. Never imports torch.

A request goes from `app` (routes) through `schema` (its fields) and `generation` (its choices) to
`dispatch` (prefill, ticket, decode), and comes back through `detokenizer` and `replies`. `fleet`
knows the workers, and `policy` decides among them.
"""
