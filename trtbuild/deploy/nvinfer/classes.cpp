// An nvinfer parser that gives each output's best class, with its probability.
#include <fstream>
#include <sstream>

#include "outputs.h"

namespace {

struct Scores {
  const char* output;
  size_t classes;
  bool areLogits;
};

#include "model.h"

// A line for each output. Older releases of nvinfer leave the labels to the parser.
std::vector<std::vector<std::string>> readLabels() {
  std::vector<std::vector<std::string>> labels;
  std::ifstream file(besideLibrary("labels.txt"));
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    labels.emplace_back();
    for (std::string word; std::getline(words, word, ';');) labels.back().push_back(word);
  }
  return labels;
}

}  // namespace

extern "C" bool ParseClasses(const std::vector<NvDsInferLayerInfo>& layers, const NvDsInferNetworkInfo&,
                             float threshold, std::vector<NvDsInferAttribute>& found, std::string& description) {
  return reported([&] {
    static const auto labels = readLabels();
    for (unsigned index = 0; index < std::size(kScores); ++index) {
      const Scores& scores = kScores[index];
      const Output values(layers, scores.output, scores.classes);
      unsigned best = 0;
      for (unsigned each = 1; each < scores.classes; ++each)
        if (values[each] > values[best]) best = each;
      const auto logit = [&](size_t each) { return values[each]; };
      const float confidence = scores.areLogits ? softmaxAt(values[best], scores.classes, logit) : values[best];
      if (!(confidence > threshold)) continue;
      const bool isNamed = index < labels.size() && best < labels[index].size();
      const std::string label = isNamed ? labels[index][best] : std::to_string(best);
      found.push_back({index, best, confidence, strdup(label.c_str())});
      description += label + " ";
    }
  });
}

[[maybe_unused]] static const NvDsInferClassiferParseCustomFunc kHasTheRightType = ParseClasses;
