#include "../ngram_proposer.h"

#include "bindings/bindings.h"

namespace finback {
namespace {

using Others = std::vector<const History*>;

void extend(History& history, Ints tokens, Ints kinds) {
  for (const int32_t token : span(tokens)) {
    require(token >= 0, "a token is negative");
    history.append({token, token < extent(kinds, 0) ? kinds(token) : token});
  }
}

const Others& checked(const Others& others) {
  require(std::count(others.begin(), others.end(), nullptr) == 0, "a history is missing");
  return others;
}

}  // namespace

void bind_ngram_proposer(nb::module_& m) {
  m.attr("NGRAM_NETWORK_SHAPE") = std::tuple(kCandidates, kFeatures, kHidden);

  nb::class_<History>(m, "History")
      .def(nb::init<>())
      .def("__len__", [](const History& self) { return self.end() - History::kMargin; })
      .def("extend", extend, "tokens"_a, "kinds"_a);

  nb::class_<NgramProposer>(m, "NgramProposer")
      .def("__init__",
           [](NgramProposer* self, Vector network, int prompt_length) {
             new (self) NgramProposer(span(network), prompt_length);
           })
      .def_prop_ro("text", &NgramProposer::text)
      .def("propose",
           [](NgramProposer& self, const Others& others, const std::vector<float>& break_even,
              float trust, bool branches) {
             std::vector<std::tuple<float, int32_t, int>> drafts;
             for (const Draft& d : self.propose(checked(others), break_even, trust, branches))
               drafts.emplace_back(d.probability, d.token, d.parent);
             return drafts;
           })
      .def("describe", [](NgramProposer& self, const Others& others, Array<int32_t, 1> tokens,
                          Array<float, 2> features) {
        require(tokens.size() == kCandidates && features.size() == kCandidates * kFeatures,
                "the arrays have another size");
        self.describe(checked(others), tokens.data(), features.data());
      });
}

}  // namespace finback
