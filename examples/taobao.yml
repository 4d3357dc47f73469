# The layout of Alibaba's Taobao display-ad data (Tianchi). GME_DATA is the folder that holds taobao/.
# NOT RUN ON THE REAL SET: tested only on small synthetic files with these columns.
warehouse: warehouse-taobao
timezone: Asia/Shanghai
impressions:
  path: ${GME_DATA}/taobao/raw_sample.csv
  ad_id: adgroup_id
  time: {column: time_stamp, format: epoch_seconds}
  label: clk # `nonclk` is its opposite, and must not be a feature
  features: {user: category, pid: category}
ads:
  path: ${GME_DATA}/taobao/ad_feature.csv
  attributes:
    cate_id: category
    campaign_id: category
    customer: category
    brand: {type: category, sql: "nullif(brand, 'NULL')"}
    price: number
users:
  path: ${GME_DATA}/taobao/user_profile.csv
  id: user
  column: userid
  features:
    cms_segid: category
    cms_group_id: category
    final_gender_code: category
    age_level: category
    pvalue_level: category
    shopping_level: category
    occupation: category
    new_user_class_level: category
split: {threshold: 60}
