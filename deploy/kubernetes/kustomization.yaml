apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [turnout.yaml, valkey.yaml]
labels:
  - pairs: {app.kubernetes.io/name: turnout}
    includeSelectors: true
images:
  - {name: turnout, newName: registry.example.com/turnout, newTag: 0.3.0}
configMapGenerator:
  - name: turnout
    files: [routes.yaml]
    # With a fixed name, a change is reloaded in place and restarts no pod.
    options: {disableNameSuffixHash: true}
