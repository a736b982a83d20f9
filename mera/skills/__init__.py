"""The SkillBook: what the student is told about each signature."""
