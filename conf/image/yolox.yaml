# YOLOX: a gray letterbox at the top left, BGR from 0 to 255.
resize: letterbox
align: top_left
pad: 114
library: opencv
interpolation: bilinear
channels: bgr
divide: 1
