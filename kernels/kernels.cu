// The one image: a file for each op, which ends with its entry points.
#include "divergence.cuh"
#include "logits.cuh"
#include "read.cuh"
#include "score.cuh"
