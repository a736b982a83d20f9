"""Find what is damaged among a workload's stored files, with the steps that would repair each."""
