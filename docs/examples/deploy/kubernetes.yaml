# Three workers behind a headless service. It has not been run on a cluster.
# The image needs the metrics extra. The metrics have no token, so keep their port inside the cluster.
apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  replicas: 3
  selector: {matchLabels: {app: worker}}
  template:
    metadata:
      labels: {app: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9100"}
    spec:
      terminationGracePeriodSeconds: 60       # More than the preStop pause plus --grace.
      containers:
        - name: worker
          image: your-image
          command: [aiorpc, worker, "app:service", --listen, "0.0.0.0:7070", --tcp-port, "7071",
                    --metrics, "0.0.0.0:9100"]
          ports: [{name: metrics, containerPort: 9100}]
          env:
            - name: AIORPC_TOKEN
              valueFrom: {secretKeyRef: {name: worker, key: token}}
          startupProbe: {grpc: {port: 7070, service: liveness}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {grpc: {port: 7070, service: liveness}, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 7070}, timeoutSeconds: 5}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}   # Lets a balancer drop the pod first.
---
apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  clusterIP: None
  selector: {app: worker}
  ports:
    - {name: grpc, port: 7070}
    - {name: lane, port: 7071}
    - {name: metrics, port: 9100}
