# One job on each core. joblib divides the cores' threads among its jobs.
defaults: [joblib]
n_jobs: -1
