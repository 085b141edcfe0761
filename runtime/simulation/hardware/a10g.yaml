memory_bytes: 24146608128
memory_bytes_per_s: 600e9
bfloat16_flops: 70e12
int8_flops: 140e12
link_bytes_per_s: 32e9
host_bytes_per_s: 32e9
borrows: {all_reduce: l40s, others: a100}
