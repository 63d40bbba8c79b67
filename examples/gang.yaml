# Four pods that start together, in one rack. Try it beside `ullage demo --stay`.
apiVersion: batch/v1
kind: Job
metadata:
  name: my-training
spec:
  parallelism: 4
  completions: 4
  template:
    metadata:
      annotations:
        ullage.dev/group: my-training
        ullage.dev/min-member: "4"
        ullage.dev/required-topology: example.com/rack
    spec:
      schedulerName: ullage
      restartPolicy: Never
      containers:
        - name: worker
          image: busybox
          command: [sleep, "60"]
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 8}
