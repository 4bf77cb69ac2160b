# A build on four pods: kubectl apply -f jobs/kubernetes/job.yaml
# It needs the image from the Dockerfile beside it, and a ReadWriteMany claim, featcache-data, with the inputs in av2/.
apiVersion: batch/v1
kind: Job
metadata:
  name: featcache
spec:
  completionMode: Indexed
  completions: 4 # keep NUM_NODES, below, the same
  parallelism: 4
  backoffLimit: 8
  podFailurePolicy:
    rules:
      - action: Ignore # a pre-empted or drained pod is replaced, and goes on from what it committed
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob # wrong usage, which no retry will mend
        onExitCodes:
          operator: In
          values: [2]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to commit finished samples
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      # The build is an init container, so that it gets SIGTERM with no shell between, and the index step follows it.
      initContainers:
        - name: build
          image: &image featcache:0.1.0
          command: [featcache, build, av2, --inputs, /data/av2, --out, $(CACHE)]
          env: &env
            - name: NUM_NODES # Kubernetes gives a pod its index, but not the count
              value: "4"
            - name: CACHE
              value: /data/cache
          resources: &resources # the number of workers and the memory cap follow these limits
            limits:
              cpu: "4"
              memory: 8Gi
          volumeMounts: &mounts
            - name: data
              mountPath: /data
      containers:
        - name: index
          image: *image
          # Pods start in order, so the last one can wait for the others without keeping them from starting.
          command:
            - sh
            - -c
            - test "$JOB_COMPLETION_INDEX" -lt `expr "$NUM_NODES" - 1` || exec featcache index "$CACHE" --wait 86400
          env: *env
          resources: *resources
          volumeMounts: *mounts
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: featcache-data
