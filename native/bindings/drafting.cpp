#include "bindings/bindings.h"
#include "draft_search.h"

namespace finback {
namespace {

using Others = std::vector<const History*>;

void extend(History& history, Ints tokens, Ints kinds) {
  for (const int32_t token : span(tokens)) {
    require(token >= 0, "a token is negative");
    history.append(History::entry_of(token, span(kinds)));
  }
}

const Others& checked(const Others& others) {
  require(std::count(others.begin(), others.end(), nullptr) == 0, "a history is missing");
  return others;
}

using TopTokens = std::vector<std::pair<int32_t, float>>;

std::vector<Scored> scored(const TopTokens& top) {
  std::vector<Scored> found;
  for (const auto& [token, logprob] : top) found.push_back({token, logprob});
  return found;
}

}  // namespace

void bind_drafting(nb::module_& m) {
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
      .def("describe", [](NgramProposer& self, const Others& others, Array<int32_t, 1> tokens,
                          Array<float, 2> features) {
        require(tokens.size() == kCandidates && features.size() == kCandidates * kFeatures,
                "the arrays have another size");
        self.describe(checked(others), tokens.data(), features.data());
      });

  m.attr("MERGE_NETWORK_SHAPE") = std::tuple(kMergedCandidates, kMergeFeatures, kHidden);
  m.attr("HEAD_CANDIDATES") = kHeadCandidates;

  nb::class_<HeadMerger>(m, "HeadMerger")
      .def("__init__",
           [](HeadMerger* self, Vector network, Ints vocabulary, Ints kinds) {
             new (self) HeadMerger(span(network), span(vocabulary), span(kinds));
           })
      .def("describe", [](const HeadMerger& self, NgramProposer& ngrams, const Others& others,
                          const TopTokens& top, int depth, uint64_t seed, float temperature,
                          Array<int32_t, 1> tokens, Array<float, 2> features) {
        require(tokens.size() == kMergedCandidates &&
                    features.size() == kMergedCandidates * kMergeFeatures,
                "the arrays have another size");
        const int position = ngrams.text().end() - History::kMargin;
        const Place place{depth, noise_key(seed, position), temperature};
        std::vector<Guess> guesses = ngrams.guess(checked(others), {});
        self.describe(guesses, scored(top), place, features.data());
        for (size_t i = 0; i < tokens.size(); ++i)
          tokens(i) = i < guesses.size() ? guesses[i].entry.token : -1;
      });

  nb::class_<DraftSearch>(m, "DraftSearch")
      .def(
          "__init__",
          [](DraftSearch* self, NgramProposer& ngrams, const Others& others,
             std::vector<float> break_even, float trust, bool branches) {
            new (self) DraftSearch(ngrams, checked(others), std::move(break_even), trust, branches);
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("drafts",
           [](const DraftSearch& self) {
             std::vector<std::tuple<float, int32_t, int>> drafts;
             for (const Draft& d : self.drafts())
               drafts.emplace_back(d.probability, d.token, d.parent);
             return drafts;
           })
      .def("pick_for_head", &DraftSearch::pick_for_head, "most"_a, "rescue_rate"_a, "cost"_a)
      .def("merge", [](DraftSearch& self, const HeadMerger& merger,
                       const std::vector<TopTokens>& tops, uint64_t seed, float temperature) {
        std::vector<std::vector<Scored>> each;
        for (const TopTokens& top : tops) each.push_back(scored(top));
        self.merge(merger, each, seed, temperature);
      });
}

}  // namespace finback
