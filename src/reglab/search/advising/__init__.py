"""`reglab advise`: which regularisers to use, at which strengths, and the effect of each."""
