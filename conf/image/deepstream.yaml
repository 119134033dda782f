# nvinfer with net-scale-factor=1/255 and maintain-aspect-ratio=1: black padding at the right and bottom.
resize: letterbox
align: top_left
pad: 0
library: opencv
interpolation: bilinear
channels: rgb
divide: 255
