"""From numbers to verdicts. Nothing here sees a tensor."""
