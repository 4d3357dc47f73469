# The Avazu mobile-ad log (Kaggle competition avazu-ctr-prediction). GME_DATA is the folder that holds avazu/.
# It has no catalog, so ads and their attributes come from the log. Run on a sample of one hour: --date 2014-10-21.
warehouse: warehouse-avazu
impressions:
  path: ${GME_DATA}/avazu/train.csv
  ad_id: C14
  time: {column: hour, format: yyMMddHH}
  label: click
  event_id: id
  features:
    banner_pos: category
    site_id: category
    site_category: category
    app_id: category
    app_category: category
    device_model: category
    device_type: category
    device_conn_type: category
ads:
  attributes: {C15: category, C16: category, C17: category, C18: category, C19: category, C21: category}
split: {threshold: 50} # for the sample; raise it for the whole log
