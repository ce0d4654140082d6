# kubectl apply -f launch/kuberay.yaml, after filling in the image and the shared volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: greyreid-sweep
spec:
  entrypoint: >-
    greyreid sweep greyreid --data /shared/market --out /shared/sweeps/lambda-margin
    --space lambda-margin --trials 40 --gpus-per-trial 1
  runtimeEnvYAML: |
    env_vars:
      MLFLOW_TRACKING_URI: http://mlflow:5000  # start it with --allowed-hosts mlflow:5000
  backoffLimit: 2  # a retry resumes the sweep
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"  # must match the image's Ray version
    authOptions: {mode: token}  # Ray requires a token, which KubeRay 1.6 or later then creates
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/greyreid:latest
              volumeMounts: &mounts [{name: shared, mountPath: /shared}]
              resources: {limits: {cpu: 4, memory: 16Gi}}
          volumes: &volumes [{name: shared, persistentVolumeClaim: {claimName: shared}}]
    workerGroupSpecs:
      - groupName: gpus
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                volumeMounts: *mounts
                resources: {limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}}
            volumes: *volumes
