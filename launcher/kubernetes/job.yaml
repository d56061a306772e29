# An Indexed Job that runs torchrun under hangwatch on two pods. The training image needs no change.
# Create the Secret once, fill in the lines marked CHANGE, and apply this file:
#   kubectl create secret generic hangwatch --from-file=secret=<(openssl rand -hex 32)
#   kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # This gives each pod a name, such as train-0.train.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # CHANGE, along with parallelism and PET_NNODES
  parallelism: 2
  backoffLimit: 4 # A crash fails every pod, so this allows two more attempts.
  podFailurePolicy:
    rules:
      # hangwatch has ended a hung job. To try again instead, write Count.
      - action: FailJob
        onExitCodes: { containerName: node, operator: In, values: [124] }
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      initContainers:
        - name: hangwatch
          image: hangwatch # CHANGE: the image from the Dockerfile beside this file
          command: [sh, -c, "cp -a /opt/hangwatch/* /volume"] # -a keeps the bytecode valid.
          volumeMounts:
            - { name: hangwatch, mountPath: /volume }
      containers:
        - name: node
          image: my-training-image # CHANGE
          command: [/opt/hangwatch/bin/hangwatch, --on-hang, kill, torchrun]
          args: [train.py] # CHANGE
          env:
            - name: HANGWATCH_SECRET
              valueFrom:
                secretKeyRef: { name: hangwatch, key: secret }
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - { name: PET_NNODES, value: "2" }
            - { name: PET_NPROC_PER_NODE, value: auto }
            - { name: PET_MASTER_ADDR, value: train-0.train }
            - { name: PET_MASTER_PORT, value: "29500" }
          resources:
            limits: { nvidia.com/gpu: 8 } # CHANGE
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: hangwatch, mountPath: /opt/hangwatch, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: hangwatch, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } }
