apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.namespaced" "shoal" | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "shoal.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 10270, targetPort: grpc}
    - {name: http, port: 10271, targetPort: http}
