"""Built-in environments: a small help desk, with synthetic traffic from its scripted teacher, and BabyAI."""
