#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

Document::Snapshot Document::snapshot() const {
  Snapshot made;
  made.kept_count_ = kept_count_;
  for (const Node* node : std::span(nodes_).first(used_)) {
    made.items_.insert(made.items_.end(), node->items.begin(), node->items.end());
    made.sizes_.push_back(static_cast<uint32_t>(node->items.size()));
  }
  return made;
}

void Document::restore(const Snapshot& snapshot) {
  used_ = snapshot.sizes_.size();
  auto items = snapshot.items_.begin();
  for (size_t i = 0; i < used_; ++i) {
    nodes_[i]->items.assign(items, items + snapshot.sizes_[i]);
    nodes_[i]->long_searches = 0;
    items += snapshot.sizes_[i];
  }
  for (; kept_count_ > snapshot.kept_count_; --kept_count_) kept_.pop_front();
}

}  // namespace shardkit::pickle
