"""The router: the OpenAI API in front of prefill and decode workers. Start with `dispatch`.

It never imports torch. Only hints outlive a request, so any number of routers can serve one fleet.
"""
