"""The outcome classifier comparison of Kratsch et al. (2020), with the multi-task model as a fifth classifier."""
