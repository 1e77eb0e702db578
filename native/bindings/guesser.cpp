#include "../guesser.h"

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

void bind_guesser(nb::module_& m) {
  m.attr("GUESSER_SHAPE") = std::tuple(kCandidates, kFeatures, kHidden);

  nb::class_<History>(m, "History")
      .def(nb::init<>())
      .def("__len__", [](const History& self) { return self.end() - History::kMargin; })
      .def("extend", extend, "tokens"_a, "kinds"_a);

  nb::class_<Guesser>(m, "Guesser")
      .def("__init__", [](Guesser* self, Vector network,
                          int prompt_length) { new (self) Guesser(span(network), prompt_length); })
      .def_prop_ro("text", &Guesser::text)
      .def("propose",
           [](Guesser& self, const Others& others, const std::vector<float>& floors, float trust,
              bool branches) {
             std::vector<std::tuple<float, int32_t, int>> drafts;
             for (const Draft& d : self.propose(checked(others), floors, trust, branches))
               drafts.emplace_back(d.chance, d.token, d.parent);
             return drafts;
           })
      .def("describe", [](Guesser& self, const Others& others, Array<int32_t, 1> tokens,
                          Array<float, 2> features) {
        require(tokens.size() == kCandidates && features.size() == kCandidates * kFeatures,
                "the arrays have another size");
        self.describe(checked(others), tokens.data(), features.data());
      });
}

}  // namespace finback
