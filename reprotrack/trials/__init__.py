"""What every search by reruns shares: knobs, recipes, consent, shields and the runner."""
