# Hardens a pretrained ConvNeXt at L∞ 4/255, after Singh et al. 2023. The data is a folder with
# train and val in it:
#     torchrun --nproc-per-node 8 -m casemate harden --config recipes/imagenet.yaml --data imagenet/
model: timm:convnext_tiny.fb_in1k
threat: linf:4/255
method: finetune
addons: [ema]
augment: crop-flip
optimiser: adamw
learning_rate: 0.001
weight_decay: 0.05
scheduler: cosine
batch_size: 1024
epochs: 50
compile: true
audit:
  limit: 5000
out: runs/imagenet
