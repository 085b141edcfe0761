memory_bytes: 48305799168
memory_bytes_per_s: 864e9
bfloat16_flops: 362e12
fp8_flops: 733e12
int8_flops: 733e12
link_bytes_per_s: 32e9
host_bytes_per_s: 32e9
borrows: h100
operators:
  # 23 timings: median error 2%, p90 10%
  all_reduce.2: {launch_us: 5.47, compute_share: 0.7, bandwidth_share: 0.595, depth_bytes: 1, shuffle_bytes: 0.807}
  # 23 timings: median error 3%, p90 8%
  all_reduce.4: {launch_us: 13.4, compute_share: 0.7, bandwidth_share: 0.0776, depth_bytes: 1, shuffle_bytes: 0.794}
  # 23 timings: median error 4%, p90 20%
  all_reduce.8: {launch_us: 25.2, compute_share: 0.7, bandwidth_share: 0.0332, depth_bytes: 1, shuffle_bytes: 0.905}
  # 573 timings: median error 4%, p90 39%
  decode_attention.bfloat16: {launch_us: 3.77, compute_share: 0.0724, bandwidth_share: 0.839, depth_bytes: 1.59e+05, shuffle_bytes: 0.0103}
  # 615 timings: median error 6%, p90 35%
  decode_attention.fp8: {launch_us: 6.54, compute_share: 0.769, bandwidth_share: 0.814, depth_bytes: 1.32e+05, shuffle_bytes: 0.00742}
  # 148 timings: median error 7%, p90 34%
  decode_mla.bfloat16: {launch_us: 7.36, compute_share: 0.134, bandwidth_share: 0.858, depth_bytes: 3.32e+05, shuffle_bytes: 31.5}
  # 28 timings: median error 1%, p90 34%
  decode_recurrence.bfloat16: {launch_us: 2.26, compute_share: 0.7, bandwidth_share: 0.768, depth_bytes: 1, shuffle_bytes: 0.902}
  # 249 timings: median error 12%, p90 31%
  experts.bfloat16: {launch_us: 1.33, compute_share: 0.33, bandwidth_share: 0.722, depth_bytes: 0.389, shuffle_bytes: 6.51}
  # 66 timings: median error 12%, p90 29%
  experts.mxfp4: {launch_us: 0.0849, compute_share: 0.352, bandwidth_share: 0.193, depth_bytes: 0.553, shuffle_bytes: 14.9}
  # 508 timings: median error 26%, p90 83%
  prefill_attention.bfloat16: {launch_us: 4.98, compute_share: 0.52, bandwidth_share: 1, depth_bytes: 2.1e+04, shuffle_bytes: 3.37}
  # 180 timings: median error 37%, p90 116%
  prefill_attention.fp8: {launch_us: 6.29, compute_share: 0.249, bandwidth_share: 1, depth_bytes: 3.52e+03, shuffle_bytes: 8.89}
  # 84 timings: median error 3%, p90 14%
  prefill_mla.bfloat16: {launch_us: 7.65, compute_share: 0.0626, bandwidth_share: 0.0872, depth_bytes: 6.89e+04, shuffle_bytes: 4.23}
  # 102 timings: median error 21%, p90 121%
  prefill_recurrence.bfloat16: {launch_us: 15.4, compute_share: 0.0558, bandwidth_share: 1, depth_bytes: 1, shuffle_bytes: 6.45}
  # 604 timings: median error 7%, p90 20%
  product.bfloat16: {launch_us: 1.42, compute_share: 0.548, bandwidth_share: 0.751, depth_bytes: 0.999, shuffle_bytes: 0.00264}
  # 592 timings: median error 8%, p90 41%
  product.fp8: {launch_us: 1.94, compute_share: 0.428, bandwidth_share: 0.746, depth_bytes: 272, shuffle_bytes: 0.607}
  # 123 timings: median error 12%, p90 44%
  spread_experts.bfloat16: {launch_us: 0.254, compute_share: 0.0906, bandwidth_share: 0.549, depth_bytes: 21.1, shuffle_bytes: 0.0506}
  # 33 timings: median error 8%, p90 48%
  spread_experts.mxfp4: {launch_us: 0.118, compute_share: 0.331, bandwidth_share: 0.146, depth_bytes: 0.713, shuffle_bytes: 29.9}
