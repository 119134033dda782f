// A stand-in for DeepStream's header, with only what the parsers use.
#pragma once
#include <string>
#include <vector>

enum NvDsInferDataType { FLOAT, HALF, INT8, INT32 };
struct NvDsInferLayerInfo {
  NvDsInferDataType dataType;
  struct { unsigned numElements; } inferDims;
  const char* layerName;
  void* buffer;
};
struct NvDsInferNetworkInfo { unsigned width, height, channels; };
struct NvDsInferParseDetectionParams { std::vector<float> perClassPreclusterThreshold; };
struct NvDsInferObjectDetectionInfo { unsigned classId; float left, top, width, height, detectionConfidence; };
struct NvDsInferAttribute { unsigned attributeIndex, attributeValue; float attributeConfidence; char* attributeLabel; };

using NvDsInferParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                                          const NvDsInferParseDetectionParams&, std::vector<NvDsInferObjectDetectionInfo>&);
using NvDsInferClassiferParseCustomFunc = bool (*)(const std::vector<NvDsInferLayerInfo>&, const NvDsInferNetworkInfo&,
                                                   float, std::vector<NvDsInferAttribute>&, std::string&);
