# CIFAR-10 at L∞ 8/255 with TRADES, AWP and a moving average, for hours of one GPU:
#     casemate harden --config recipes/cifar10-long.yaml
data: cifar10
model:
  id: wide-resnet
  activation: silu
threat: linf:8/255
method: trades
addons: [awp, ema]
augment: crop-flip
optimiser: sgd
learning_rate: 0.2
scheduler: cosine
batch_size: 512
epochs: 200
compile: true
out: runs/cifar10-long
