# torchvision's ImageNet classifiers: Resize(256), CenterCrop(224), ToTensor(), Normalize().
resize: center_crop
crop_fraction: 0.875
interpolation: bilinear
channels: rgb
divide: 255
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
