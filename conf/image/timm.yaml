# timm's default evaluation transform. Set crop_fraction to the model's crop_pct.
resize: center_crop
crop_fraction: 0.875
interpolation: bicubic
channels: rgb
divide: 255
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
