# YOLOv5 and later: a centred gray letterbox, RGB from 0 to 1.
resize: letterbox
align: center
pad: 114
library: opencv
interpolation: bilinear
channels: rgb
divide: 255
