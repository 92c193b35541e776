apiVersion: 1
providers:
  - {name: kvtransfer, type: file, options: {path: /dashboards}}
