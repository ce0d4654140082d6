# GreyReID's table 4: what each branch adds, trained without the global loss.
variants:
  baseline grey:
    settings: {model.streams: [grey], model.widths: [256]}
    paper: [57.0, 78.7]
  baseline rgb:
    settings: {model.streams: [rgb], model.widths: [512]}
    paper: [77.8, 90.6]
  one part:
    settings: {model.streams: [rgb, grey], model.parts: 1, loss.global_loss: false}
    paper: [83.5, 93.0]
  two parts:
    settings: {model.streams: [rgb, grey], model.parts: 2, loss.global_loss: false}
    paper: [85.3, 94.1]
scorings:
  baseline grey + rgb: {of: [baseline grey, baseline rgb], paper: [81.8, 91.9]}
  one part, grey: {of: [one part], branches: [grey], paper: [59.0, 80.1]}
  one part, rgb: {of: [one part], branches: [rgb], paper: [79.2, 90.7]}
  one part, joint: {of: [one part], branches: [joint], paper: [82.4, 92.4]}
  one part, grey + joint: {of: [one part], branches: [grey, joint], paper: [80.6, 92.1]}
  one part, rgb + joint: {of: [one part], branches: [rgb, joint], paper: [82.5, 92.3]}
  one part, grey + rgb: {of: [one part], branches: [grey, rgb], paper: [83.1, 92.8]}
  two parts, grey: {of: [two parts], branches: [grey], paper: [59.5, 79.8]}
  two parts, rgb: {of: [two parts], branches: [rgb], paper: [80.0, 91.3]}
  two parts, joint: {of: [two parts], branches: [joint], paper: [84.3, 94.2]}
  two parts, grey + joint: {of: [two parts], branches: [grey, joint], paper: [83.5, 93.6]}
  two parts, rgb + joint: {of: [two parts], branches: [rgb, joint], paper: [85.0, 94.1]}
  two parts, grey + rgb: {of: [two parts], branches: [grey, rgb], paper: [83.7, 93.4]}
