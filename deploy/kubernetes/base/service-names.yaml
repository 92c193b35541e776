# A variable whose value is a Service's name follows that name through a namePrefix or a nameSuffix.
nameReference:
  - kind: Service
    version: v1
    fieldSpecs:
      - kind: Deployment
        path: spec/template/spec/containers/env/value
      - kind: StatefulSet
        path: spec/template/spec/containers/env/value
