// An nvinfer parser that gives each row's box and best class, in the pixels of the model's input.
#include <array>

#include "outputs.h"

namespace {

// A value is at first + row * rowStep + column * columnStep. Without an output, the model has no such columns.
struct Columns {
  const char* output;
  size_t first, rowStep, columnStep;
};
enum class Squash { none, sigmoid, softmax };
enum class Coding { corners, centres, grid };

#include "model.h"

const float kLargestShare = 4;  // If no edge of a frame's boxes is past this, they are shares of it and not pixels.

class Table {
 public:
  Table(const std::vector<NvDsInferLayerInfo>& layers, const Columns& at, size_t rows, size_t columns) : at_(at) {
    if (at.output) values_ = Output(layers, at.output, index(rows - 1, columns - 1) + 1);
  }
  float operator()(size_t row, size_t column = 0) const { return values_[index(row, column)]; }

 private:
  size_t index(size_t row, size_t column) const { return at_.first + row * at_.rowStep + column * at_.columnStep; }
  Columns at_;
  Output values_;
};

using Box = std::array<float, 4>;

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

// YOLOX's offsets from a cell, as centre and size. Each stride's cells follow the last one's, row by row.
Box fromGrid(const Box& box, size_t row, const NvDsInferNetworkInfo& input) {
  for (const size_t stride : kStrides) {
    const size_t across = input.width / stride, cells = across * (input.height / stride);
    if (row < cells)
      return {(box[0] + row % across) * stride, (box[1] + row / across) * stride, std::exp(box[2]) * stride,
              std::exp(box[3]) * stride};
    row -= cells;
  }
  throw std::runtime_error("infer-dims is not the size that this parser was exported for.");
}

Box cornersOf(const Table& boxes, size_t row, const NvDsInferNetworkInfo& input) {
  Box box = {boxes(row, 0), boxes(row, 1), boxes(row, 2), boxes(row, 3)};
  if (kYFirst) box = {box[1], box[0], box[3], box[2]};
  if (kCoding == Coding::grid) box = fromGrid(box, row, input);
  if (kCoding == Coding::corners) return box;
  return {box[0] - box[2] / 2, box[1] - box[3] / 2, box[0] + box[2] / 2, box[1] + box[3] / 2};
}

// The column of the best score that is not the background's, and its probability.
std::pair<size_t, float> bestOf(const Table& scores, size_t row) {
  size_t best = kBackground == 0;
  for (size_t each = best + 1; each < kScoresInRow; ++each)
    if (int(each) != kBackground && scores(row, each) > scores(row, best)) best = each;
  const float score = scores(row, best);
  if (kSquash == Squash::softmax)
    return {best, softmaxAt(score, kScoresInRow, [&](size_t each) { return scores(row, each); })};
  return {best, kSquash == Squash::sigmoid ? sigmoid(score) : score};
}

struct Detection {
  unsigned label;
  float score;
  Box box;
};

std::vector<Detection> detect(const std::vector<NvDsInferLayerInfo>& layers, const NvDsInferNetworkInfo& input,
                              const std::vector<float>& thresholds) {
  const Table boxes(layers, kBoxes, kRows, 4), scores(layers, kScores, kRows, kScoresInRow);
  const Table classes(layers, kClasses, kRows, 1), objectness(layers, kObjectness, kRows, 1);
  const size_t rows = kCount.output ? std::clamp<float>(Table(layers, kCount, 1, 1)(0), 0, kRows) : kRows;
  std::vector<Detection> found;
  for (size_t row = 0; row < rows; ++row) {
    auto [column, score] = bestOf(scores, row);
    if (kObjectness.output) score *= kSquash == Squash::none ? objectness(row) : sigmoid(objectness(row));
    const float label = kClasses.output ? classes(row) : column;
    if (label >= 0 && label < thresholds.size() && score > 0 && score >= thresholds[size_t(label)])
      found.push_back({unsigned(label), score, cornersOf(boxes, row, input)});
  }
  return found;
}

}  // namespace

extern "C" bool ParseBoxes(const std::vector<NvDsInferLayerInfo>& layers, const NvDsInferNetworkInfo& input,
                           const NvDsInferParseDetectionParams& settings,
                           std::vector<NvDsInferObjectDetectionInfo>& objects) {
  return reported([&] {
    auto found = detect(layers, input, settings.perClassPreclusterThreshold);
    const bool areShares = std::none_of(found.begin(), found.end(), [](const Detection& each) {
      return std::max(each.box[2], each.box[3]) > kLargestShare;
    });
    for (auto& [label, score, box] : found) {
      for (size_t edge = 0; edge < 4; ++edge) {
        const float side = edge % 2 ? input.height : input.width;
        box[edge] = std::clamp(box[edge] * (areShares ? side : 1), 0.f, side);
      }
      NvDsInferObjectDetectionInfo object{};  // Newer releases have more fields.
      object.classId = label;
      object.detectionConfidence = score;
      object.left = box[0];
      object.top = box[1];
      object.width = box[2] - box[0];
      object.height = box[3] - box[1];
      if (object.width > 0 && object.height > 0) objects.push_back(object);
    }
  });
}

[[maybe_unused]] static const NvDsInferParseCustomFunc kHasTheRightType = ParseBoxes;
