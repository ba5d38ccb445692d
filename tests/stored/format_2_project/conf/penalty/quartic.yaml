quartic:
  _target_: penalties.Quartic
  strength: 0.01
