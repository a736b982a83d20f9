"""What a cycle asks the teacher: answers for failed slices, advice for skills, and its agreement with itself."""
