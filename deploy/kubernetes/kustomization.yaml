# kubectl apply -k deploy/kubernetes. Create the Secret first: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - volume-claim.yaml
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  - name: dinserve
    newName: dinserve # Where you pushed it
    newTag: latest
