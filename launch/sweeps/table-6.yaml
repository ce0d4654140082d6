# GreyReID's table 6: the branch losses and the global loss.
variants:
  no branch losses:
    settings: {loss.branch_losses: false, loss.global_loss: true}
    paper: [79.1, 91.1]
  no global loss:
    settings: {loss.branch_losses: true, loss.global_loss: false}
    paper: [85.3, 94.1]
  both:
    settings: {loss.branch_losses: true, loss.global_loss: true}
    paper: [85.6, 94.5]
