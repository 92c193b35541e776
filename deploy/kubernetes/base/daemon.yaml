# What the pods of all four daemons have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every
spec:
  template:
    spec:
      # A Service named kvtransfer would set KVTRANSFER_PORT, which is the variable of --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 615 # Beyond --shutdown-timeout and the router's pause.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daemon
          image: kvtransfer:cpu
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: STORE_SERVICE, value: store}
            - {name: KVTRANSFER_STORE, value: "$(STORE_SERVICE):7100"}
          envFrom:
            - configMapRef: {name: kvtransfer}
            # For HF_TOKEN, KVTRANSFER_API_KEY and KVTRANSFER_BACKEND.
            - secretRef: {name: kvtransfer-env, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # /health answers while the model loads, so a large one needs no longer allowance.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /run/kvtransfer, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: token
          secret: {secretName: kvtransfer-token, defaultMode: 0440}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
