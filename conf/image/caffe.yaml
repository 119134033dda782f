# Models from Caffe: cv2.resize, BGR pixels less the ImageNet means.
resize: stretch
library: opencv
interpolation: bilinear
channels: bgr
divide: 1
mean: [103.939, 116.779, 123.68]
