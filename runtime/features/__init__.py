"""What a request can ask for beyond the paper. Each feature is whole here, and met at one seam."""
