// Whole pages of zeros, from the operating system.
#pragma once

#include <memory>

#include "kernels.h"

namespace leanlstm::sweep {

Index page_bytes();

// `bytes` is a multiple of the page. The page after them cannot be read.
std::shared_ptr<char> pages_before_guard(Index bytes);

}  // namespace leanlstm::sweep
