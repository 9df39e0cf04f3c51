# CIFAR-10 at L∞ 8/255 in two minutes of one large GPU:
#     casemate harden --config recipes/cifar10.yaml
data: cifar10
model:
  id: preact-resnet
  activation: silu
threat: linf:8/255
method: escalating
addons: [ema]
augment: crop-flip
batch_size: 512
budget: 120
compile: true
out: runs/cifar10
