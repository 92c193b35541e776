apiVersion: v2
name: kvtransfer
description: Disaggregated LLM serving, with a router, prefill and decode workers, and a KV store
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
