//===- Tenants.h - The programs that share a workspace ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_TENANTS_H
#define COMMFUSE_RUNTIME_CORE_TENANTS_H

#include <functional>
#include <list>
#include <memory>

namespace commfuse::runtime {

/// A program's claim, which ends with it.
using Lease = std::shared_ptr<void>;

/// `Needs` has `include`, which makes it cover another.
template <typename Needs>
class Tenants {
public:
  /// `vacate` is called when the last lease ends.
  explicit Tenants(std::function<void()> vacate) : vacate(std::move(vacate)) {}

  Lease add(Needs needs) {
    auto place = all.insert(all.end(), std::move(needs));
    return {&*place, [this, place](void *) {
              all.erase(place);
              if (all.empty())
                vacate();
            }};
  }

  /// Programs run one at a time, so this is the most that any one needs.
  Needs combine() const {
    Needs most;
    for (const Needs &needs : all)
      most.include(needs);
    return most;
  }

private:
  std::list<Needs> all;
  std::function<void()> vacate;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_TENANTS_H
