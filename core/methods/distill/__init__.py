"""Knowledge distillation from trained models into a small one."""
