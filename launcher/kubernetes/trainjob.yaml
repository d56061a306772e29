# A TrainJob of Kubeflow Trainer 2 that runs torchrun under hangwatch. A TrainJob cannot add an init
# container, so a runtime does that. One runtime serves all jobs of its namespace.
# Create the Secret once, fill in the lines marked CHANGE, and apply this file:
#   kubectl create secret generic hangwatch --from-file=secret=<(openssl rand -hex 32)
#   kubectl apply -f trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-with-hangwatch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {} # Trainer then sets the PET_* variables.
  template:
    spec:
      # Start all pods again after a hang, up to three times. Any other failure is final.
      failurePolicy:
        maxRestarts: 3
        rules:
          - { name: hung, action: RestartJobSet, onJobFailureReasons: [PodFailurePolicy] }
          - { name: other, action: FailJobSet }
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: { containerName: node, operator: In, values: [124] }
              template:
                spec:
                  restartPolicy: Never
                  initContainers:
                    - name: hangwatch
                      image: hangwatch # CHANGE: the image from the Dockerfile beside this file
                      command: [sh, -c, "cp -a /opt/hangwatch/* /volume"] # -a keeps the bytecode valid.
                      volumeMounts:
                        - { name: hangwatch, mountPath: /volume }
                  containers:
                    - name: node
                      image: my-training-image # Each TrainJob names its own.
                      env:
                        - name: HANGWATCH_SECRET
                          valueFrom:
                            secretKeyRef: { name: hangwatch, key: secret }
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts:
                        - { name: hangwatch, mountPath: /opt/hangwatch, readOnly: true }
                        - { name: shm, mountPath: /dev/shm }
                  volumes:
                    - { name: hangwatch, emptyDir: {} }
                    - { name: shm, emptyDir: { medium: Memory } }
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: { kind: TrainingRuntime, name: torch-with-hangwatch }
  trainer:
    image: my-training-image # CHANGE
    command: [/opt/hangwatch/bin/hangwatch, --on-hang, kill, torchrun]
    args: [train.py] # CHANGE
    numNodes: 2 # CHANGE
    resourcesPerNode:
      limits: { nvidia.com/gpu: 8 } # CHANGE
