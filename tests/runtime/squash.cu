// tanh(gain * x) in FP32, as a plugin that registers itself. It builds against TensorRT 8 and 10.
#include <NvInferRuntime.h>

using namespace nvinfer1;

__global__ void squash(const float* in, float* out, int count, float gain) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) out[index] = tanhf(gain * in[index]);
}

struct Squash : IPluginV2DynamicExt {
  float gain;
  explicit Squash(const void* value) : gain(*static_cast<const float*>(value)) {}

  const char* getPluginType() const noexcept override { return "Squash"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}
  int getNbOutputs() const noexcept override { return 1; }
  int initialize() noexcept override { return 0; }
  void terminate() noexcept override {}
  void destroy() noexcept override { delete this; }
  IPluginV2DynamicExt* clone() const noexcept override { return new Squash(&gain); }
  size_t getSerializationSize() const noexcept override { return sizeof gain; }
  void serialize(void* buffer) const noexcept override { *static_cast<float*>(buffer) = gain; }
  DataType getOutputDataType(int, const DataType*, int) const noexcept override { return DataType::kFLOAT; }
  DimsExprs getOutputDimensions(int, const DimsExprs* inputs, int, IExprBuilder&) noexcept override { return *inputs; }
  void configurePlugin(const DynamicPluginTensorDesc*, int, const DynamicPluginTensorDesc*, int) noexcept override {}
  size_t getWorkspaceSize(const PluginTensorDesc*, int, const PluginTensorDesc*, int) const noexcept override {
    return 0;
  }
  bool supportsFormatCombination(int position, const PluginTensorDesc* ports, int, int) noexcept override {
    return ports[position].type == DataType::kFLOAT && ports[position].format == TensorFormat::kLINEAR;
  }
  int enqueue(const PluginTensorDesc* described, const PluginTensorDesc*, const void* const* inputs,
              void* const* outputs, void*, cudaStream_t stream) noexcept override {
    int count = 1;
    for (int axis = 0; axis < described->dims.nbDims; axis++) count *= described->dims.d[axis];
    squash<<<count / 256 + 1, 256, 0, stream>>>(static_cast<const float*>(*inputs), static_cast<float*>(*outputs),
                                                count, gain);
    return cudaGetLastError();
  }
};

struct SquashCreator : IPluginCreator {
  PluginField field{"gain", nullptr, PluginFieldType::kFLOAT32, 1};
  PluginFieldCollection fields{1, &field};

  const char* getPluginName() const noexcept override { return "Squash"; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  void setPluginNamespace(const char*) noexcept override {}
  const PluginFieldCollection* getFieldNames() noexcept override { return &fields; }
  IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) noexcept override {
    return new Squash(given->fields->data);
  }
  IPluginV2* deserializePlugin(const char*, const void* data, size_t) noexcept override { return new Squash(data); }
};

REGISTER_TENSORRT_PLUGIN(SquashCreator);
